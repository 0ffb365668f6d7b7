"""The ways a command ends early."""


class UserError(Exception):
    """Something the user can put right. The message names the file or flag, the cause and the fix."""


class TrainingError(Exception):
    """Valid input, but the run cannot go on. The message says what to change."""


class Stopped(Exception):
    """All ranks agreed to stop, and what a resume needs is saved."""
