"""Questions with images, for the library and for a batch."""

import json

from support.vision import image_file, image_part

ONE, TWO, LARGE = image_file(seed=1), image_file(seed=2), image_file((200, 150), 3)


def user(*parts):
    parts = [image_part(part) if isinstance(part, bytes) else part for part in parts]
    return {"role": "user", "content": parts}


def ask(model, *messages, **options):
    return model.chat(messages, **{"max_new": 3, "effort": "off", "logprobs": 3} | options).finish()


def batch_line(*parts):
    return json.dumps({"messages": [user(*parts)], "effort": "off", "max_new": 3, "logprobs": 3})
