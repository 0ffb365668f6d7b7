"""The first code of every task: hold the stop signals back until there is a handler, then hand over to submitit."""

import signal
import sys

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGUSR2, signal.SIGTERM))

    from submitit.core.submission import process_job

    process_job(sys.argv[-1])  # submitit's own command line follows ours, and ends with its folder
