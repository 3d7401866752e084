"""The library's chat arguments, as they become a request's spec."""

import numpy as np
import pytest

from deltafin.client.requests.openai_fields import chat_spec
from deltafin.tiers.errors import InputError

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("variables", [None, {}, {"enable_thinking": False}])
@pytest.mark.parametrize("effort", ["hihg", "", "enabled", True, 3, ["low"], {"effort": "low"}])
def test_an_invalid_effort_is_refused_with_or_without_template_variables(effort, variables):
    with pytest.raises(InputError, match="The effort cannot be"):
        chat_spec(HI, effort, chat_template_kwargs=variables)


@pytest.mark.parametrize("name", ["reasoning_effort", "thinking_effort"])
def test_an_invalid_effort_among_the_template_variables_is_refused(name):
    with pytest.raises(InputError, match=f"chat_template_kwargs.{name}: 'hihg' is no effort"):
        chat_spec(HI, chat_template_kwargs={name: "hihg"})
    assert chat_spec(HI, chat_template_kwargs={name: "high"}).effort == "high"
    assert chat_spec(HI, chat_template_kwargs={name: None}).effort is None


@pytest.mark.parametrize("budget", [7, np.int64(7)])
def test_template_variables_leave_the_effort_and_the_budget_as_they_were_given(budget):
    spec = chat_spec(HI, "low", chat_template_kwargs={"tone": "dry"}, think_budget=budget)
    assert (spec.effort, spec.options.think_budget, spec.variables) == ("low", 7, {"tone": "dry"})
