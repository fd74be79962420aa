"""Detection of exact and near-duplicate images."""

import posixpath
import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from detlab_pipelines.checks.image_scan import ImageInfo
from detlab_pipelines.ground_truth import GroundTruth
from detlab_pipelines.images import THUMBNAIL_SIDE

_PIXEL_TOLERANCE = 10  # maximum thumbnail difference, out of 255, of a re-encoded or resized duplicate
_BOX_TOLERANCE = 0.005  # maximum box displacement, as a fraction of the image size
_MIN_CONTRAST = 32  # thumbnails with less contrast are indistinguishable
_NUM_NEIGHBORS = 8  # candidates per image and round
_PAIRS_PER_CHUNK = 16_384

# Roboflow names each augmented version of photo.jpg photo_jpg.rf.HASH.jpg, and again for each further export.
_ROBOFLOW_SUFFIX = re.compile(r"(_[a-z]+[.-]rf[.-][0-9a-f]+)*(_[a-z]+)?\.rf\.[0-9a-f]+$", re.IGNORECASE)


def find_duplicates(ground_truth: GroundTruth, image_infos: Sequence[ImageInfo]) -> np.ndarray:
    """Return (N,) group ids. Duplicates have identical bytes, or similar thumbnails and the same boxes."""
    thumbnail_bytes = b"".join(info.thumbnail for info in image_infos)
    thumbnails = np.frombuffer(thumbnail_bytes, np.uint8).reshape(len(ground_truth), -1, 3)
    descriptors = _compute_descriptors(ground_truth, thumbnails)
    candidates = np.flatnonzero(np.ptp(thumbnails, axis=1).max(axis=1) >= _MIN_CONTRAST)
    edges = np.zeros((2, 0), int)
    # Coarse descriptors select a few neighbors per image; the full thumbnails then confirm them. Copies can fill all
    # of an image's neighbors and hide a second cluster, so the search is repeated with one image per group.
    while (pairs := _confirm_pairs(candidates[_find_near_pairs(descriptors[candidates])], thumbnails)).size:
        edges = np.hstack([edges, pairs])
        candidates = candidates[
            np.unique(_label_components(len(ground_truth), edges)[candidates], return_index=True)[1]
        ]
    same_bytes = _link_equal_keys(info.digest for info in image_infos)
    return _label_components(len(ground_truth), np.hstack([edges, same_bytes]))


def find_roboflow_variants(files: Sequence[str]) -> np.ndarray:
    """Return (N,) group ids that join Roboflow's versions of an image, and their original, in any directories."""
    stems = [posixpath.splitext(posixpath.basename(file))[0] for file in files]
    originals = list(map(strip_roboflow_suffix, stems))
    exported = {original for original, stem in zip(originals, stems, strict=True) if original != stem}
    return _link_equal_keys(original if original in exported else index for index, original in enumerate(originals))[1]


def strip_roboflow_suffix(stem: str) -> str:
    return _ROBOFLOW_SUFFIX.sub("", stem)


def join_groups(*keys: Iterable[Hashable]) -> np.ndarray:
    """Return (N,) group ids that join the items that are equal in any of `keys`, each of which has N values."""
    edges = [_link_equal_keys(values) for values in keys]
    return _label_components(edges[0].shape[1], np.hstack(edges))


def _link_equal_keys(keys: Iterable[Hashable]) -> np.ndarray:
    """Return (2, N) pairs of each index and the first index with the same key."""
    first_by_key: dict[Hashable, int] = {}
    return np.array([(index, first_by_key.setdefault(key, index)) for index, key in enumerate(keys)]).T


def _confirm_pairs(pairs: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Return those of `pairs` (2, P) whose thumbnails match."""
    differences = [
        np.abs(thumbnails[first].astype(np.int16) - thumbnails[second]).max(axis=(1, 2), initial=0)
        for first, second in np.array_split(pairs, 1 + pairs.shape[1] // _PAIRS_PER_CHUNK, axis=1)
    ]
    return pairs[:, np.concatenate(differences) <= _PIXEL_TOLERANCE]


def _compute_descriptors(ground_truth: GroundTruth, thumbnails: np.ndarray) -> np.ndarray:
    """Return each image's 3 x 3 brightness grid, mean box and box count, scaled so that duplicates differ by < 1."""
    cell_means = thumbnails.reshape(-1, 3, THUMBNAIL_SIDE // 3, 3, THUMBNAIL_SIDE).mean(axis=(2, 4)).reshape(-1, 9)
    counts = ground_truth.count_boxes()
    normalized_boxes = ground_truth.boxes / np.tile(ground_truth.sizes[ground_truth.image_index, ::-1], 2)
    mean_box = np.zeros((len(ground_truth), 4))
    np.add.at(mean_box, ground_truth.image_index, normalized_boxes / counts[ground_truth.image_index, None])
    return np.hstack([cell_means / _PIXEL_TOLERANCE, mean_box / _BOX_TOLERANCE, 2 * counts[:, None]])


def _find_near_pairs(descriptors: np.ndarray) -> np.ndarray:
    """Return (2, P) index pairs of each descriptor and its nearest neighbors within Chebyshev distance 1."""
    # Deduplicate first, because ties slow the k-d tree.
    unique, first_indices, inverse = np.unique(descriptors, axis=0, return_index=True, return_inverse=True)
    _, neighbors = KDTree(unique).query(unique, k=_NUM_NEIGHBORS, p=np.inf, distance_upper_bound=1)
    query, rank = np.nonzero(neighbors < len(unique))
    near_pairs = first_indices[[query, neighbors[query, rank]]]
    equal_pairs = np.stack([np.arange(len(descriptors)), first_indices[inverse]])
    pairs = np.hstack([near_pairs, equal_pairs])
    return pairs[:, pairs[0] != pairs[1]]


def _label_components(num_items: int, pairs: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `num_items` nodes, given the edges `pairs` (2, P)."""
    adjacency = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(num_items, num_items))
    return connected_components(adjacency, directed=False)[1]
