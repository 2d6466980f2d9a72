"""Plot, save and show a notebook's results. Importing this package applies the figure style."""

from ..tables import Formatted, Latex
from .charts import cell_map, curves, forest, gap_map, intervals, ladder, lines, precision_recall, question
from .export import card, figure, finding, record_claims, say, table
from .style import COLOURS, GREY, LINES, PAPER, WIDTH, line, shades
