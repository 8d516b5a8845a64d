"""How the publisher of pretrained weights resizes and crops an image for them."""

from dataclasses import dataclass

from PIL import Image

_MOST_MARGIN = 64  # times the cropped area


@dataclass(frozen=True)
class Resizing:
    """A resize to `scaled`, and then a crop of the centre to `cropped`. Each is (height, width)."""

    scaled: tuple[int, int]
    cropped: tuple[int, int]
    keeps_proportions: bool  # if so, the image is made just large enough to cover `scaled`
    method: str  # Pillow's name for it
    rounds_down: bool  # an odd margin is halved downwards by transformers, and to even by timm

    def __call__(self, image: Image.Image, height: int, width: int) -> Image.Image:
        """Returns the image at this size. At another size than `cropped`, the margin scales too."""
        tall = self.scaled[0] * height // self.cropped[0]
        wide = self.scaled[1] * width // self.cropped[1]
        if self.keeps_proportions:
            tall, wide = (
                max(tall, wide * image.height // image.width),
                max(wide, tall * image.width // image.height),
            )
        margins = tall - height, wide - width
        top, left = (x // 2 if self.rounds_down else round(x / 2) for x in margins)
        method = Image.Resampling[self.method.upper()]
        if tall * wide <= _MOST_MARGIN * height * width:
            return image.resize((wide, tall), method).crop((left, top, left + width, top + height))
        # A sliver would take gigabytes if it were scaled whole.
        x, y = image.width / wide, image.height / tall
        box = left * x, top * y, (left + width) * x, (top + height) * y
        return image.resize((width, height), method, box)

    def describe(self) -> str:
        """Returns a phrase for the plan."""
        share = self.cropped[0] / self.scaled[0]
        crop = f", and the central {share:.0%}" if share < 1 or self.keeps_proportions else ""
        return f"{self.method} {'resizing' if self.keeps_proportions else 'stretching'}{crop}"
