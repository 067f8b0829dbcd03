"""Tracing a model into a program, and reading, rewriting and running that.

Only this package knows JAX's primitives and their parameters, so a new release of JAX has one
place in which to break things.

| To | See |
| --- | --- |
| Trace a model | `tracing`, which uses `modules`, `bundled`, `caches` and `building` |
| Tell whether a caller is tracing | `enclosing` |
| Read a program | `program`, the kinds in `primitives`, `parameters` and `axes` |
| Tell two apart | `signature` and `callbacks` within a process, and `fingerprint` in a log |
| See into sealed steps | `exported` and `foreign` |
| Find its precision | `narrowest` |
| Write a pass | `rewriting` |
| Run a program | `interpreter` |
| Keep one in a checkpoint | `stored` |
| Run a model with its rules for derivatives | `replay` |
"""
