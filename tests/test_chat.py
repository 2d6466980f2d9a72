import jinja2
import pytest

from uqnb.errors import ModelError
from uqnb.models.chat import ChatTemplate


def create_template(source):
    return ChatTemplate(lambda messages, thinking: jinja2.Template(source).render(messages=messages))


@pytest.mark.parametrize("content", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_render_prompt_includes_messages_as_strings_or_parts(content):
    template = create_template("{% for m in messages %}{{ m.role }}:" + content + ";{% endfor %}assistant:")
    expected = "system:Be brief.;user:Who?;assistant:Me;user:Why?;assistant:"
    assert template.render_prompt([("Who?", "Me")], "Why?", "Be brief.") == expected


def test_render_prompt_rejects_template_that_omits_message():
    with pytest.raises(ModelError, match="omits the user's message"):
        create_template("{% for m in messages %}{{ m.text }}{% endfor %}assistant:").render_prompt([], "Why?")
