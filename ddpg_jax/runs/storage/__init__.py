"""The run folder. docs/run-folder.md describes its format.

Every change is a rename of something complete, so a folder stays valid whenever its writer dies.
"""
