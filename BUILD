exports_files(["LICENSE"])

exports_files(
    [
        "docs/coverage.md",
        "docs/device_coverage.md",
        "docs/known_faults.md",
        "scripts/fault_links.py",
        "scripts/markdown.py",
        "scripts/op_test_pages.py",
        "scripts/op_test_reach.py",
    ],
    visibility = ["//testing:__pkg__"],
)
