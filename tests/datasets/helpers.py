"""Writing small folders of images."""

from PIL import Image


def put(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (4, 4))).save(path, **options)
