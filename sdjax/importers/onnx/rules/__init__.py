"""The rules for ONNX's ops, one family to a file. Importing this package registers them all."""

from sdjax.importers.rule_tables import import_modules

import_modules(__name__)
