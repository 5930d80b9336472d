"""The compatibility promises: what a release documented and stored keeps working.

These tests use only documented names and commands, so that a refactoring never needs to edit them.
`tools.make_released_fixtures` writes each ``format_N`` directory, which must not change afterwards.
"""
