"""Triton's interpreter patches its whole language again at every call of a helper, which takes most of its time."""

import sys


def patch_once_a_launch():
    from triton.runtime import interpreter

    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def run_afresh(self, *arguments, **options):
        patched.clear()
        return run(self, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh


def hurry_if_used():
    if "triton.runtime.interpreter" in sys.modules:
        patch_once_a_launch()
