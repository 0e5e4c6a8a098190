"""What a part of a model costs on a target, and the objective that weighs two costs."""
