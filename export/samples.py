"""Two model-written passages that every export runs. They are kept apart so that the distance is an honest one."""

# Shows the rounding which directions each layer's inputs take.
CALIBRATION = (
    'Rain had fallen all night, so Maria took the 7:45 train instead of cycling. "Are you coming tomorrow?" she asked.'
    "\n\n1. Prices rose by 3% in March, officials said.\n2. Water boils at a lower temperature on a mountain because "
    "the air pressure is lower.\n\ndef area(r):\n    return 3.14 * r ** 2\n\nI think we should try again, although "
    "nobody knows whether it will work. The old bridge was built by a company of soldiers during the war, and it has "
    "carried traffic ever since. Engineers who examined it found that the stone had worn less than they expected. "
    "Many of the families in the valley still keep sheep, and in the summer they move them up to the high pastures. "
    "If you want to learn a language, the best thing you can do is speak it every day, even when you make mistakes."
)

# Measures the finished bundle against fp32.
CHECK = (
    "The village library opens at nine on weekdays and closes a little after five. Most people come in to borrow a "
    "book or to read the paper, but some just want a warm place to sit. Last year the council found enough money to "
    "repair the roof, and the work was finished before the first snow. There are now plans for a second reading room, "
    "which would give children somewhere quiet to do their homework after school."
)
