#!/bin/sh
""":"
# DeepSpeed's launcher hands this file to Python, which sees these lines as a string.
# Run by a shell instead, the file hands itself to the launcher.
exec deepspeed "$0" "$@"
":"""

import sys

from credal_megatron.cli import main

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))
