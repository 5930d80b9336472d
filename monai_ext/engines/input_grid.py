"""Return a prediction to the grid of its input file after preprocessing has resampled, flipped or cropped it."""

from typing import Any

from monai.transforms import Compose, Invertd, LazyTrait


def restore_input_grid(item: dict[str, Any], case: dict, preprocessing: Any) -> dict[str, Any]:
    """Return the preprocessed `item` of `case` with its ``pred``, as if `preprocessing` had no spatial transform."""
    if not getattr(item["image"], "applied_operations", None):
        return item
    steps = Compose([preprocessing]).flatten().transforms
    other_steps = [step for step in steps if isinstance(step, Compose) or not isinstance(step, LazyTrait)]
    if len(other_steps) == len(steps):
        return item
    prediction = item["pred"]
    # Nearest-neighbor interpolation, so that probabilities and class indices give the same mask.
    invert = Invertd("pred", preprocessing, "image", nearest_interp=True)
    restored = invert({"image": item["image"], "pred": prediction.float().cpu()})["pred"].to(prediction)
    if prediction.is_floating_point():  # the cropped region is background
        restored[0] += (1 - restored.sum(0)).clamp(min=0)
    # Reading the case again keeps the label exact, where inverting it would lose what was cropped or resampled.
    return {**Compose(other_steps)(case), "pred": restored}
