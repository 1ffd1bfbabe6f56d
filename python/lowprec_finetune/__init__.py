"""The front end of `lowprec finetune`. It has no interface for other programs.

It is a package of its own, so that a checkout can run it without compiling the extension modules.
"""
