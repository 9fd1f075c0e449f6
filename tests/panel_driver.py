"""Works a panel's real widgets, as a browser would."""

import re


def assert_tone_agrees_with_the_peak(view):
    """For right gradients: only a real saving is green, and more than 100% is explained."""
    percent = int(re.search(r"(\d+)% of", view.verdict)[1])
    assert view.tone == "caution" or (view.tone == "good" and percent <= 90), view.verdict
    assert ("It is over 100% because" in view.verdict + view.note) == (percent > 100), view.verdict


def choose(panel, **settings):
    """Set some controls, click the button if there is one, and return the view."""
    for name, value in settings.items():
        control, widget = panel._controls[name], panel._inputs[name]
        if hasattr(control, "options"):
            widget.index = control.values.index(value)
        else:
            widget.value = value
    if panel._button is not None:
        panel._last_click = ({}, 0)  # this is no double click
        panel._button.click()
    if panel._failure is not None:
        raise panel._failure
    assert panel._view.html() in panel._output.value
    assert panel._view.verdict
    return panel._view


def every_setting(panel, **fixed):
    """Yield (settings, view) for every combination of the controls that are not `fixed`.

    Sliders take their ends and their default. Neighbouring combinations differ in one control.
    """
    combinations = [fixed]
    for name, control in panel._controls.items():
        if name not in fixed:
            combinations = [
                settings | {name: value}
                for index, settings in enumerate(combinations)
                for value in control.values[:: -1 if index % 2 else 1]
            ]
    for settings in combinations:
        yield settings, choose(panel, **settings)
