"""For each line of input, a script and its arguments in JSON, prints the report of `check`.

Each script has a process of its own, as under the command, but the slow imports are made once.
"""

import json
import os
import pickle
import sys
import tempfile
from multiprocessing import Pipe

from transformers import LlamaForCausalLM  # noqa: F401
from trl import SFTTrainer  # noqa: F401


def ask(words, scratch):
    from glassrun._cli import script_process
    from glassrun._cli.commands.check import _check
    from glassrun._recording.question import Question

    ours, theirs = Pipe()
    ours.send_bytes(pickle.dumps((Question(words=words, is_check=True), scratch, False)))
    ours.send_bytes(pickle.dumps((_check, ((),), {})))
    if not os.fork():
        ours.close()
        os.dup2(2, 1)
        sys.argv[1:] = [str(theirs.fileno())]
        script_process.main()
    theirs.close()
    report, _ = pickle.loads(ours.recv_bytes())
    print(json.dumps(vars(report) or {"error": str(report)}, default=vars), flush=True)


for line in sys.stdin:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not os.fork():
            try:
                ask(json.loads(line), folder)
            except BaseException as error:
                print(json.dumps({"error": repr(error)}), flush=True)
            os._exit(0)
        os.wait()
