"""One writer for each output format. A writer takes a result and returns text.

Import the writer you need from its own module, so that only the HTML writer loads jinja2 and pygments.
"""
