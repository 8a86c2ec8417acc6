-- Box queries over 250 million synthetic GPS points, in units of 0.00001 degree.
-- A trip is 250 points along a straight line, and starts near one of 40 cities; the larger cities have more trips.
CREATE VIEW trips AS
SELECT id, id % 250 AS step, (x ^ (x >> 29)) * 4354685564936845355 AS p, (x ^ (x >> 31)) * 7723592293110705685 AS q
FROM (SELECT value AS id, value / 250 * 7046029254386353131 AS x FROM range(250000000));
CREATE TABLE points AS
SELECT id,
       CAST(269000 + city * 7919 % 40 * 50000 + (p >> 52) * ((p >> 46) & 63) / 4 + step * (((p >> 34) & 63) - 32) + id * 31 % 7 AS INT) AS lon,
       CAST(5040000 - city * 104729 % 41 * 25000 + (q >> 52) * ((q >> 46) & 63) / 4 + step * (((q >> 34) & 63) - 32) + id * 17 % 5 AS INT) AS lat,
       CAST((q >> 20) & 127 AS SMALLINT) AS speed
FROM (SELECT *, ((p >> 8) & 1023) * ((q >> 8) & 1023) * 40 >> 20 AS city FROM trips);

SELECT * FROM bwd_decompose('points');
-- count in a city, all bits
SELECT count(*) FROM points WHERE lon BETWEEN 250001 /* vary */ AND 288000 AND lat BETWEEN 5020001 /* vary */ AND 5060000;
-- count in a district, all bits
SELECT count(*) FROM points WHERE lon BETWEEN 268288 /* vary */ AND 270228 AND lat BETWEEN 5040222 /* vary */ AND 5042448;
-- points in a street, all bits
SELECT id, speed FROM points WHERE lon BETWEEN 275001 /* vary */ AND 275300 AND lat BETWEEN 5046001 /* vary */ AND 5046300;

SELECT * FROM bwd_decompose('points', 'lon=12, lat=12');
-- count in a city, 12 bits
SELECT count(*) FROM points WHERE lon BETWEEN 250001 /* vary */ AND 288000 AND lat BETWEEN 5020001 /* vary */ AND 5060000;
-- count in a district, 12 bits
SELECT count(*) FROM points WHERE lon BETWEEN 268288 /* vary */ AND 270228 AND lat BETWEEN 5040222 /* vary */ AND 5042448;
-- points in a street, 12 bits
SELECT id, speed FROM points WHERE lon BETWEEN 275001 /* vary */ AND 275300 AND lat BETWEEN 5046001 /* vary */ AND 5046300;
