exports_files(["LICENSE"])

exports_files(
    [
        "docs/generated/device_coverage.md",
        "docs/generated/known_bugs.md",
        "docs/generated/op_coverage.md",
        "scripts/bug_links.py",
        "scripts/markdown.py",
        "scripts/op_test_pages.py",
        "scripts/op_test_reach.py",
    ],
    visibility = ["//testing:__pkg__"],
)
