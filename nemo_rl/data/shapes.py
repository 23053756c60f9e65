"""The named set `shapes`: pictures drawn by code, with a question that only the picture answers."""

import io
import random

from PIL import Image, ImageDraw

from nemo_rl.data.readers.rows import Row

ROWS, SIDE = 1024, 128
COLOURS = ("red", "green", "blue", "yellow")
QUESTION = "Which quarter has the {} shape? 1: top left, 2: top right, 3: bottom left, 4: bottom right."


def shapes() -> list[Row]:
    """Each quarter of a picture holds a shape of another colour. They are numbered 1 to 4, as one reads."""
    draw, rows = random.Random(0), []
    for _ in range(ROWS):
        picture, colours = Image.new("RGB", (SIDE, SIDE), "white"), draw.sample(COLOURS, 4)
        for quarter, colour in enumerate(colours):
            radius = draw.randint(14, 26)
            x, y = (half * SIDE // 2 + draw.randint(radius, SIDE // 2 - radius) for half in (quarter % 2, quarter // 2))
            ImageDraw.Draw(picture).regular_polygon((x, y, radius), draw.choice([3, 4, 32]), fill=colour)
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        answer = draw.randrange(4)
        rows.append({"image": file.getvalue(), "input": QUESTION.format(colours[answer]), "output": str(answer + 1)})
    return rows
