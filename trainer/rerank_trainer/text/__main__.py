"""The export that a server starts when it meets a model for the first time: SOURCE FOLDER."""

import sys
from pathlib import Path

from rerank_server.core.errors import RerankError
from rerank_server.core.text.locating import REFUSED
from rerank_trainer.text.originals import load_original

if __name__ == "__main__":
    try:
        model = load_original(sys.argv[1], Path())
        from rerank_trainer.text.export import export

        export(model, Path(sys.argv[2]))
    except RerankError as error:
        print(" ".join(str(error).split()))
        sys.exit(REFUSED)
