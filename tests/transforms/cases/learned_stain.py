from tests.transforms.cases import Case
from tests.transforms.cases.stain import tile

CASES = [Case("DCGMMNormalize", tile), Case("GANNormalize", tile), Case("VAENormalize", tile)]
