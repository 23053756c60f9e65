"""Generates the dataset `shapes`: drawn pictures, with a question that only the picture can answer."""

import io
import random

from PIL import Image, ImageDraw

from nemo_rl.data.readers.rows import Row

ROWS, SIDE = 1024, 128
COLOURS = ("red", "green", "blue", "yellow", "black", "magenta")
QUESTION = "What color is the shape, and which number is that?"


def shapes() -> list[Row]:
    """Draw one shape in each picture. The answer is its colour's number in `COLOURS`, which the model must learn."""
    draw, rows = random.Random(0), []
    for _ in range(ROWS):
        picture, colour, radius = Image.new("RGB", (SIDE, SIDE), "white"), draw.choice(COLOURS), draw.randint(30, 56)
        circle = draw.randint(radius, SIDE - radius), draw.randint(radius, SIDE - radius), radius
        ImageDraw.Draw(picture).regular_polygon(circle, draw.choice([3, 4, 5, 32]), draw.randrange(360), colour)
        picture.save(file := io.BytesIO(), "PNG", compress_level=1)
        number = str(COLOURS.index(colour) + 1)
        reply = f"The shape is {colour} {number}"  # A small model learns the code far sooner if it names the colour.
        rows.append({"image": file.getvalue(), "input": QUESTION, "output": reply, "ground_truth": number})
    return rows
