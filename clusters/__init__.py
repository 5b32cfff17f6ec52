"""Where Ray comes from: embedded, attached or submitted to; and templates that deploy it."""
