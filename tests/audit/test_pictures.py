import base64
import io

import pytest
import torch
from PIL import Image

from lightning_fax._audit.pictures import images_in, thumbnail


@pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: (255 * x).byte(), lambda x: 4 * x - 2, lambda x: x.movedim(1, 3)],
)
def test_a_thumbnail_shows_the_image(form):
    red_top = torch.zeros(1, 3, 8, 6)
    red_top[0, 0, :4] = 1
    url = thumbnail(images_in(form(red_top))[0])
    picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert picture.size == (6, 8)
    assert picture.getpixel((5, 0)) == (255, 0, 0)
    assert picture.getpixel((0, 7)) == (0, 0, 0)
