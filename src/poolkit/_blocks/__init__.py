"""A forward job on a chunked array, block by block: for Dask, and for swapped bytes."""
