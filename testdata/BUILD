# Small models for the tests and the docs. write_models.py writes them.

package(default_visibility = ["//visibility:public"])

exports_files([
    "embedder.pb",
    "multi_add.pb",
    "multi_add.pbtxt",
    "small_conv.pb",
    "two_heads.keras",
])

filegroup(
    name = "autoencoder",
    srcs = glob(["autoencoder/**"]),
)
