"""Import MONAI without the libraries that only some of its components use, which take half of its import time.

While MONAI is imported, ``sys.modules`` holds a proxy for each such module, as with `importlib.util.LazyLoader`, which
cannot be used because MONAI reads attributes of each module at once. No library is modified: the first use of a proxy
imports the real module, and any later ``import`` statement gets the real one.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# Each module, with the names that MONAI or Ignite imports from it. Importing any other name loads the module.
# A listed name may be called or passed to `isinstance`, but cannot be a base class or an exception type.
DEFERRED_NAMES = {
    "h5py": (),
    "matplotlib": (),
    "matplotlib.pyplot": (),
    "pandas": ("DataFrame",),
    "scipy.optimize": ("linear_sum_assignment",),
    "scipy.signal": ("hilbert", "iirnotch"),
    "skimage.exposure": (),
    "skimage.measure": ("centroid", "find_contours"),
    "skimage.morphology": ("disk", "opening"),
    "skimage.segmentation": ("watershed",),
    "sklearn": (),
    "sklearn.linear_model": ("LogisticRegression",),
    "sklearn.metrics": ("silhouette_score",),
    "tensorboard.compat.proto.summary_pb2": ("Summary",),
    "torch.distributed.optim": ("ZeroRedundancyOptimizer",),
    "torch.utils.tensorboard": ("SummaryWriter",),
    "torchvision": (),
    "torchvision.models": (),
    "torchvision.models.detection._utils": ("BalancedPositiveNegativeSampler", "Matcher"),
    "torchvision.models.detection.backbone_utils": ("_validate_trainable_layers",),
    "torchvision.models.feature_extraction": ("create_feature_extractor", "get_graph_node_names"),
    "zarr": (),
}


class _ModuleProxy(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__, self.__file__ = ModuleSpec(name, None), "<deferred>"
        vars(self).update({member: _MemberProxy(name, member) for member in (*DEFERRED_NAMES[name], "__path__")})

    def __getattr__(self, name: str) -> Any:
        return _import_member(self.__name__, name)


class _MemberProxy:
    def __init__(self, module: str, name: str) -> None:
        self._path = module, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _import_member(*self._path)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(_import_member(*self._path), name)

    def __iter__(self) -> Iterator[Any]:  # the import of an unlisted submodule iterates over ``__path__``
        return iter(_import_member(*self._path))

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, _import_member(*self._path))


@contextmanager
def defer_optional_imports() -> Iterator[None]:
    """Within the context, the installed modules of `DEFERRED_NAMES` are imported only when they are used."""
    names = [name for name in DEFERRED_NAMES if name not in sys.modules and find_spec(name.partition(".")[0])]
    proxies = {name: _ModuleProxy(name) for name in names}
    for name, proxy in proxies.items():
        parent, _, child = name.rpartition(".")
        if parent in proxies:
            setattr(proxies[parent], child, proxy)
    sys.modules.update(proxies)
    try:
        yield
    finally:
        _remove_proxies()


def _import_member(module: str, name: str) -> Any:
    _remove_proxies()  # a real module must not import a proxy
    return getattr(import_module(module), name)


def _remove_proxies() -> None:
    for name in DEFERRED_NAMES:
        if isinstance(sys.modules.get(name), _ModuleProxy):
            del sys.modules[name]
