"""Models that work on NumPy arrays: functions, estimators and ONNX files.

| File | Job |
| --- | --- |
| `wrapping` | `from_function`, and the model that it returns |
| `calling` | The callback that runs any of them on a batch |
| `adapter` | What each kind tells of itself |
| `estimators`, `boosters`, `onnx_files` | The adapters of each library |
| `framing`, `own_labels` | From codes to words, and from labels to indices |
| `learned` | The digest of what an estimator has learned |

Nothing here imports those libraries before it is handed one of their models.
"""
