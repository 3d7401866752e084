"""Answers the requests on its input with the public library of whichever release runs it."""

import json
import sys

from deltafin.client import Observer, load


class Printing(Observer):
    def inform(self, text):
        print(json.dumps({"said": text}), flush=True)

    def progress(self, label, done, total):
        print(json.dumps({"label": label, "done": done / total}), flush=True)


def main():
    job = json.load(sys.stdin)
    with load(**job["load"], observer=Printing()) as model:
        for request in job["requests"]:
            ask = model.chat if "messages" in request else model.complete
            reply = ask(request.pop("messages", None) or request.pop("prompt"), **request).finish()
            stats = reply.stats
            found = {"ids": reply.output_ids, "read": stats.bytes["drive"], "passes": stats.passes}
            found |= {"prefill_s": stats.prefill_s, "decode_s": stats.decode_s}
            found |= {"decode": reply.profile.get("decode")}
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
