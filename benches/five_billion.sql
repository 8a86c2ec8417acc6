-- One column that is larger than any single buffer, and has more than 2^32 rows.
CREATE TABLE u AS
SELECT CAST((x ^ (x >> 29)) * 4354685564936845355 >> 32 AS INT) AS a
FROM (SELECT value * 7046029254386353131 AS x FROM range(5000000000));

SELECT * FROM bwd_decompose('u');
-- range count, 5 billion rows
SELECT count(*) FROM u WHERE a BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- a count above 2^32
SELECT count(*) FROM u WHERE a > -2000000001 /* vary */;
