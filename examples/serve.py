"""An export behind an HTTP endpoint on this machine, with only torch and transformers installed.

python examples/serve.py EXPORT [PORT]
curl -d '["Who wrote Emma?"]' http://127.0.0.1:8000
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

calibration = Path(sys.argv[1], "calibration.json")
dtype = json.loads(calibration.read_bytes())["dtype"] if calibration.exists() else "auto"
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True, dtype=dtype)


class Handler(BaseHTTPRequestHandler):
    timeout = 10  # or an idle connection would keep all others waiting

    def do_POST(self) -> None:
        try:
            prompts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body = 200, [x | {"withheld": None, "reasoning": None} for x in model.answer(tokenizer, prompts)]
        except (TypeError, ValueError) as error:
            status, body = 400, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


server = HTTPServer(("127.0.0.1", int(sys.argv[2]) if len(sys.argv) > 2 else 8000), Handler)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
