"""What the tests of `op_suite` do. They compose the public checks, and judge nothing themselves."""
