import csv
import io

import numpy as np

import smoothjax as sj


def make(radii, name="run", **fields):
    size, zeros = len(radii), np.zeros(len(radii), int)
    arrays = {"index": np.arange(size), "label": zeros, "prediction": zeros, "time": zeros}
    return sj.Run(name=name, radius=np.array(radii, float), **arrays | fields)


def at(sigma, radii, name="run", **fields):
    return make(radii, name, noise=sj.Gaussian(sigma), **fields)


def table(runs, **options):
    return sj.report(runs, **{"radii": [0, 1, 2], "intervals": False} | options)


def rows(runs, **options):
    return list(csv.DictReader(io.StringIO(table(runs, format="csv", **options))))
