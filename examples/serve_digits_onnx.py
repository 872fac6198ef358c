"""Serves the digits model over HTTP with ONNX Runtime alone: no glassrun, no PyTorch.

glassrun demo --run-dir runs/demo
glassrun export --run-dir runs/demo --format onnx --output digits.onnx
python examples/serve_digits_onnx.py digits.onnx --port 8000
curl -d @images.json http://127.0.0.1:8000    # a list of images, each 64 pixels from 0 to 255
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnxruntime

MOST_BYTES = 1 << 20

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("--port", type=int, default=8000)
arguments = parser.parse_args()

session = onnxruntime.InferenceSession(arguments.model)
(image,) = session.get_inputs()
class_names = json.loads(session.get_modelmeta().custom_metadata_map["glassrun"])["class_names"]


def classify(images):
    # The model standardises its own input, so the pixels go in as they are.
    pixels = np.array(images, np.uint8).reshape(len(images), *image.shape[1:])
    (logits,) = session.run(None, {image.name: pixels})
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return [
        {"class": class_names[row.argmax()], "probability": float(1 / row.sum())} for row in odds
    ]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 < size <= MOST_BYTES:
                raise ValueError(f"The body must hold 1 to {MOST_BYTES} bytes.")
            status, answer = 200, classify(json.loads(self.rfile.read(size)))
        except (ValueError, TypeError, OverflowError) as error:
            status, answer = 400, {"error": f"Send a list of images of {image.shape[1:]}. {error}"}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


server = HTTPServer(("127.0.0.1", arguments.port), Handler)
print(f"Serving on http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
