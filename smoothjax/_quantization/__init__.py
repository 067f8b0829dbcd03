"""`quantize`: the same model, with its products in fewer bits.

The model is traced once, on a single row. That program is rewritten, and the result maps it over
any batch. So it needs nothing more of the original, and its rows are independent by construction.

| Step | File |
| --- | --- |
| Trace one row, fold BatchNorm, and compute what depends on the weights alone | `plain` |
| Find the layers, and measure what they get from noisy copies | `layers`, `observing` |
| Write the program anew, with checks wherever a NaN could be lost | `writing`, `sizes` |
| Choose the layers and their arithmetic | `half`, or `int8` with `rounded_layers` |
| Give some steps a faster form | `blocks`, `slicing` |
| The result, and how it compares with the original | `quantized_model`, `comparison` |
"""
