"""A threaded server on one shared model. Each request chooses its own steering.

python server.py MODEL fantasy=out/gpt2-fantasy
curl localhost:8000 -d '{"prompt": "Yesterday I", "steering": {"fantasy": 1.0}}'
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from transformers import AutoModelForCausalLM, AutoTokenizer

from steerwrap import SteeredModel


def make_server(name: str, adapters: dict[str, str], port: int = 8000) -> ThreadingHTTPServer:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = SteeredModel(AutoModelForCausalLM.from_pretrained(name))
    for adapter, source in adapters.items():
        model.load_adapter(source, adapter)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                inputs = tokenizer(request["prompt"], return_tensors="pt")
                output = model.generate(**inputs, steering=request.get("steering"), max_new_tokens=20)
                status, reply = 200, {"text": tokenizer.decode(output[0, inputs.input_ids.shape[1] :])}
            except (ValueError, KeyError) as error:
                status, reply = 400, {"error": str(error)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    make_server(sys.argv[1], dict(argument.split("=", 1) for argument in sys.argv[2:])).serve_forever()
