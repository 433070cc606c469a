"""How to read the ops that the table cannot describe. Where Java's kernel has a defect, so has what is built here."""

from sdjax.importers.rule_tables import import_modules

import_modules(__name__)
