"""Measuring a loader, and saying why it is slow.

A `Recorder` in each worker writes to a `Board` in shared memory. The loader's `Profile` adds the
boards up as `Facts`, from which `advice` chooses a cure. `journal` keeps every loader's profile.
"""
