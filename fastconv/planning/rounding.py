from fastconv.planning.plan import Output

in_dtype = Output.in_dtype
