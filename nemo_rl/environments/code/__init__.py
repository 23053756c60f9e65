"""The `code` environment, which runs a reply's Python program against its row's tests in a sandbox."""
