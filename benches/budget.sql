-- Four 32-bit columns of 2^30 rows, 16 GiB as Arrow, on a device that may hold only part of them.
CREATE VIEW noise AS
SELECT id, (x ^ (x >> 29)) * 4354685564936845355 AS p, (x ^ (x >> 31)) * 7723592293110705685 AS q
FROM (SELECT id, (x ^ (x >> 32)) * 2685821657736338717 AS x
      FROM (SELECT value AS id, value * 7046029254386353131 AS x FROM range(1073741824)));
CREATE TABLE u AS
SELECT CAST(p >> 32 AS INT) AS a, CAST(q >> 32 AS INT) AS b, CAST((p << 24) >> 32 AS INT) AS c, CAST((q << 24) >> 32 AS INT) AS d
FROM noise;

SET bwd.device_memory = '4.8G';
SELECT * FROM bwd_decompose('u');
-- count on a, 30% budget
SELECT count(*) FROM u WHERE a BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- count on b, 30% budget
SELECT count(*) FROM u WHERE b BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- count on c, 30% budget
SELECT count(*) FROM u WHERE c BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- count on d, 30% budget
SELECT count(*) FROM u WHERE d BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;

SET bwd.device_memory = '6.4G';
-- count on a, 40% budget
SELECT count(*) FROM u WHERE a BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- count on b, 40% budget
SELECT count(*) FROM u WHERE b BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- count on c, 40% budget
SELECT count(*) FROM u WHERE c BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
-- count on d, 40% budget
SELECT count(*) FROM u WHERE d BETWEEN 123456789 /* vary */ AND 552953518 /* vary */;
