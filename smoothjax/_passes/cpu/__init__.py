"""All that works round XLA on a CPU.

XLA has three libraries for a CPU's products. YNNPACK is its default. Options can leave the
convolutions to Eigen, or hand them to oneDNN. JAX allows options only on the outermost `jit`, so
under a caller's `jit` there are none, and passes must make the default safe.

| File | What it works round | JAX |
| --- | --- | --- |
| `releases` | Lists the releases that were tested, and tells the users of others | |
| `options` | YNNPACK's convolutions are slow | 0.10.2, 0.12.1 |
| `extremes` | YNNPACK's maxima drop a NaN | 0.10.2 |
| `bfloat16` | YNNPACK computes garbage from bfloat16 | 0.12.1 |
| `bfloat16_gradients` | The same under a gradient, whose sums also stop growing | 0.10.2, 0.12.1 |
| `convolutions` | Some layouts and sizes are slow, and negative padding is wrong | 0.10.2, 0.12.1 |
| `convolution_gradients` | The gradients of a convolution are slow | 0.12.1 |
| `pooling_gradients` | So is that of a max pooling | 0.12.1 |
| `sums` | So is a sum for each channel | 0.12.1 |
| `onednn` | oneDNN is right only for some float32 networks | 0.12.1 |
| `matrix_units` | oneDNN drops a NaN after a product in bfloat16 | 0.12.1 |

`tests/backend/test_workarounds.py` shows each wrong result without its workaround. When such a test
fails on a new release, that release no longer needs it.
"""
