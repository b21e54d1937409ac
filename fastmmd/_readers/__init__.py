"""Files as people save them: arrays, images and tables."""
