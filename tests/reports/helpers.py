import numpy as np

import smoothjax as sj


def make(radii, name="run", **fields):
    size, zeros = len(radii), np.zeros(len(radii), int)
    arrays = {"index": np.arange(size), "label": zeros, "prediction": zeros, "time": zeros}
    return sj.Run(name=name, radius=np.array(radii, float), **arrays | fields)
