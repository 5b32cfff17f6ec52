"""Patches that let libraries run with no GPU and no weights. A file's name starts with the library that it patches.

Every patch goes through patching.py, which names its target and checks that it exists. No module here imports
transformers or bitsandbytes: their shims wait until something else does.
"""
