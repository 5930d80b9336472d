"""The normalizers that classify the pixels of each image by stain, without training: Khan and Bejnordi."""

from monai.config import KeysCollection

from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.stain.base import Reference, StainNormalizer
from monai_ext.transforms.stain.classwise_methods import BejnordiMethod, KhanMethod

__all__ = ["BejnordiNormalize", "BejnordiNormalized", "KhanNormalize", "KhanNormalized"]


class KhanNormalize(KhanMethod, StainNormalizer):
    """Unmix with image-specific stain vectors, and map each stain by a smoothing spline (Khan et al. 2014).

    Each stain vector is the mean color of the pixels whose probability for that stain exceeds 0.75. A stain's spline
    maps the 5th, 50th and 95th percentiles of its channel to the reference's, in that stain's pixels and in the other
    tissue. See `StainNormalizer` for the arguments.

    The paper was not available, so these steps and their constants follow the authors' MATLAB toolbox. Departures:

    - Their classifier is trained on annotated pixels, with a descriptor of the image's colors as an input. This one is
      a naive Bayes classifier that is fitted to each image, from a threshold on the red channel.
    - The stain vectors are separated by at least about 20 degrees, because closer ones amplify noise into speckles.
    - The splines are linearized at 12 concentrations, with slopes from 1/4 to 4, so they cannot invert contrast.
    - Negative concentrations are not clipped. The class means are mixtures of both stains, so many pixels have them.
    - It fits a sample of tissue pixels, preserves the background, and does not map a stain that either image lacks.

    Example:
        >>> from monai_ext.phantoms import histology_phantom
        >>> KhanNormalize()(histology_phantom(64).image).shape
        (3, 64, 64)
    """


class BejnordiNormalize(BejnordiMethod, StainNormalizer):
    """Align the HSD distributions of the hematoxylin and eosin pixels with the reference's (Bejnordi et al. 2016).

    Nuclei are detected by shape, and their pixels train a classifier for the image. The chroma of each class is
    centered, rotated to its principal axes, and mapped piecewise linearly between five percentiles; its density gets
    the reference's mean and standard deviation. Class probabilities blend the maps. See `StainNormalizer` for the
    arguments.

    Only the paper's abstract was available, so these steps follow its summary in section 3.2.1 of the thesis and the
    source of the authors' program, WSICS. Departures:

    - A test of chord lengths at sampled pixels replaces the Hough transform for ellipses. It accepts nuclei of 3 to 64
      pixels; in an image with too few, all pixels that are dark in the red channel are used.
    - One linear naive Bayes classifier replaces both their nearest-neighbor labels and their naive Bayes weights.
      Its logits are halved, which softens the transition between the classes.
    - The background keeps its color, where WSICS aligns it as a third class.
    - Rotations are at most 45 degrees, gains are from 1/4 to 4, and a class that either image lacks is not mapped.

    Example:
        >>> from monai_ext.phantoms import histology_phantom
        >>> BejnordiNormalize()(histology_phantom(64).image).shape
        (3, 64, 64)
    """


class KhanNormalized(DictionaryTransform):
    """Dictionary form of `KhanNormalize`."""

    def __init__(
        self,
        keys: KeysCollection,
        reference: Reference | None = None,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, KhanNormalize(reference, max_value), allow_missing_keys)


class BejnordiNormalized(DictionaryTransform):
    """Dictionary form of `BejnordiNormalize`."""

    def __init__(
        self,
        keys: KeysCollection,
        reference: Reference | None = None,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, BejnordiNormalize(reference, max_value), allow_missing_keys)
