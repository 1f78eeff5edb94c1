"""The streaming tool-call parser for Qwen's XML-like format, and the grammar for constrained decoding of it.

The format only resembles XML: nothing is escaped, and a value's type comes from the tool's schema.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""
