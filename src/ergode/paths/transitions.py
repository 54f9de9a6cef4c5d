from ergode.paths.driver import Driver
from ergode.paths.form import Form


def obstacle(form: Form) -> str | None:
    return "it is not written yet"


class ExactTransitions(Driver):
    pass
