"""What admission uses of transformers beyond its public API."""

import jinja2


def template_environment(template: str) -> jinja2.Environment:
    """transformers adds tags and functions to Jinja, and a plain environment would refuse them."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment: jinja2.Environment = _compile_jinja_template(template).environment
    return environment
