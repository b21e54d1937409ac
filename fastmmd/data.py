"""Arrays and folders of images, read as people save them. Images need Pillow."""

from ._readers.archives import load_archive
from ._readers.arrays import load_array
from ._readers.images import fitted, image_files, load_images, load_pages, typical_side
from ._readers.pixels import as_images

__all__ = [
    "as_images",
    "fitted",
    "image_files",
    "load_archive",
    "load_array",
    "load_images",
    "load_pages",
    "typical_side",
]
